from fleet_rlm.cli import main

main()
