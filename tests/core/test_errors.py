from fedge_core.errors import first_line


def test_a_library_error_is_quoted_by_its_first_line():
    assert first_line(ValueError("no such layer\nTraceback follows")) == "no such layer"


def test_a_library_error_without_text_is_quoted_all_the_same():
    assert first_line(AssertionError()) == "AssertionError"
