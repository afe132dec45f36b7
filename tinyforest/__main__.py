from tinyforest.cli.app import main

main()
