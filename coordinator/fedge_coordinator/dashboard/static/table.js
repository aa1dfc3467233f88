// The device table. It sorts and filters plain rows, and makes elements for one page of them.

const PAGE = 20;
const GRAVITY = new Map(Object.keys(TROUBLES).map((trouble, at) => [trouble, at]));
const collator = new Intl.Collator("en", { numeric: true });

function boardOf({ cores, accelerator, memory, temperature, battery }) {
  const parts = [
    cores && counted(cores, "core"),
    accelerator,
    memory && `${whole(memory / 2 ** 20)} MiB`,
    temperature != null && `${temperature} °C`,
    battery != null && `battery ${battery}%`,
  ];
  return parts.filter(Boolean).join(", ");
}

const condition = (row) => (row.trouble ? pill(TROUBLES[row.trouble], row.trouble) : h("span.quiet", row.state || "–"));

// A column is left out if no device has a value in it. `value` is what it sorts by, and `cell` shows that.
// A phone shows only the major ones.
const COLUMNS = [
  { title: "Device", major: true, kind: "name", value: (row) => row.name, cell: (name) => clipped("p", name) },
  {
    title: "State",
    major: true,
    value: (row) => GRAVITY.get(row.trouble) ?? GRAVITY.size + (row.state !== "online"),
    cell: (_, row) => condition(row),
  },
  {
    title: "Domain",
    value: (row) => row.domain,
    cell: (domain) => clipped("p", domain),
    has: (row) => row.domain !== row.name,
  },
  {
    title: "Role",
    value: (row) => (row.holdout ? "held\u00a0out" : row.trains === false ? "none" : "trains"),
    has: (row) => row.trains === false,
  },
  { title: "Model", value: (row) => row.model, cell: (model) => clipped("p", model) },
  { title: "Samples", kind: "number", value: (row) => row.samples, cell: whole },
  { title: "Updates", kind: "number", value: (row) => row.updates ?? (row.trains === false ? null : 0), cell: whole },
  { title: "Task", kind: "number", value: (row) => row.seconds, cell: duration },
  { title: "Step", kind: "number", value: (row) => row.step, cell: duration },
  { title: "Link", kind: "number", value: (row) => row.link, cell: (rate) => `${size(rate)}/s` },
  {
    title: "Release",
    major: true,
    kind: "number",
    value: (row) => row.release,
    cell: (number, row) => [number, row.release_model].filter(Boolean).join("/"),
  },
  {
    title: "Board",
    kind: "quiet",
    value: (row) => row.temperature ?? row.memory ?? row.cores,
    cell: (_, row) => clipped("p", boardOf(row)),
  },
  {
    title: "Remarks",
    major: true,
    kind: "words",
    value: (row) => row.remarks?.[0],
    cell: (_, row) => row.remarks.map((text) => h("p", text)),
  },
];

class DeviceTable {
  constructor() {
    const input = () => this.#show(0);
    this.search = h("input", { type: "search", placeholder: "Search devices", "aria-label": "Search devices", input });
    this.card = new Card("", "Devices", this.search);
    this.filter = new Choice("Filter", input, "filters");
    [this.head, this.body, this.count] = [h("tr"), h("tbody"), h("span.quiet", { role: "status" })];
    this.back = h("button", { click: () => this.#show(this.page - 1) }, "Previous");
    this.next = h("button", { click: () => this.#show(this.page + 1) }, "Next");
    const table = h(".scroll", h("table.list.devices", h("thead", this.head), this.body));
    fill(this.card.body, this.filter.element, table, h(".pager", this.count, this.back, this.next));
    [this.column, this.way, this.page] = [COLUMNS[1], 1, 0];
  }

  update({ devices }) {
    if (!this.card.showsIf(devices.length)) return;
    this.rows = devices;
    const releases = [...new Set(devices.map((row) => row.release).filter(Boolean))].sort((a, b) => b - a);
    const filters = [
      ["all", () => true],
      ...Object.keys(TROUBLES).map((trouble) => [trouble, (row) => row.trouble === trouble]),
      ["held out", (row) => row.holdout],
      ...releases.slice(0, 4).map((number) => [releaseName(number), (row) => row.release === number]),
    ];
    this.filters = new Map(filters);
    const counts = filters.map(([name, test]) => [name, devices.filter(test).length]).filter(([, count]) => count);
    this.options = counts.map(([name, count]) => [name, `${sentence(name)} · ${whole(count)}`]);
    this.columns = COLUMNS.filter(({ value, has }) => devices.some(has ?? ((row) => value(row) != null)));
    this.#sort();
    this.#show(this.page);
  }

  /** Rows without a value come last either way, and the slower of two that are alike comes first. */
  #sort() {
    const keyed = this.rows.map((row) => [this.column.value(row), row]);
    const compare = keyed.some(([value]) => typeof value === "string") ? collator.compare : (a, b) => a - b;
    const order = (a, b) => (a == null || b == null ? (a == null) - (b == null) : this.way * compare(a, b));
    const lag = (row) => (row.trouble === "slow" ? row.seconds : 0);
    this.sorted = keyed.sort((a, b) => order(a[0], b[0]) || lag(b[1]) - lag(a[1])).map(([, row]) => row);
    refill(
      this.head,
      this.columns.map(({ title }) => title),
      () => this.columns.map((column) => this.#heading(column)),
    );
    this.columns.forEach((column, at) => {
      this.head.children[at].ariaSort = column !== this.column ? null : this.way > 0 ? "ascending" : "descending";
    });
  }

  #heading(column) {
    const click = () => {
      this.way = column === this.column ? -this.way : column.kind === "number" ? -1 : 1;
      this.column = column;
      this.#sort();
      this.#show(0);
    };
    return h(
      `th.${column.kind ?? ""}.${column.major ? "" : "minor"}`,
      { scope: "col" },
      h("button", { click }, column.title),
    );
  }

  #show(page) {
    const passes = this.filters.get(this.filter.offer(this.options));
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const text = (row) =>
      (row.text ??= [row.name, row.domain, row.state, row.trouble, row.model, row.accelerator, row.remarks]
        .join("\n")
        .toLowerCase());
    const found = this.sorted.filter((row) => passes(row) && words.every((word) => text(row).includes(word)));
    const last = Math.max(0, Math.ceil(found.length / PAGE) - 1);
    const first = PAGE * (this.page = Math.min(page, last));
    const shown = found.slice(first, first + PAGE);
    const cellOf = (row, { kind = "", major, value, cell = String }) =>
      h(`td.${kind}.${major ? "" : "minor"}`, value(row) != null && cell(value(row), row));
    refill(this.body, [shown, this.columns], () =>
      shown.map((row) =>
        h(
          "tr",
          this.columns.map((column) => cellOf(row, column)),
        ),
      ),
    );
    this.count.textContent = shown.length
      ? `${whole(first + 1)}–${whole(first + shown.length)} of ${whole(found.length)}`
      : "No device matches.";
    this.back.hidden = this.next.hidden = !last;
    [this.back.disabled, this.next.disabled] = [!this.page, this.page === last];
  }
}
