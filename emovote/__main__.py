from emovote.cli import main

main()
