from vadcli.cli import main

main()
