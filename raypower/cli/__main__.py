from raypower.cli import main

main(prog_name="raypower")
