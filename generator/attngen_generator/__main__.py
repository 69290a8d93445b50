from attngen_generator.cli.main import main

main()
