from ctx_to_lora.cli.main import main

main()
