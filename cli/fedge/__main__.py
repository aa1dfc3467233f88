from fedge.main import main

main()
