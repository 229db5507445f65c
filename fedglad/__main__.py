from fedglad.cli.main import main

main(prog_name="fedglad")
