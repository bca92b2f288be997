from tests.support.chaos.faults import main

main()
