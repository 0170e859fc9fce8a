from alignment_lab.cli import main

main()
