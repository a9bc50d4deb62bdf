from migrate_ddp.cli import main

main(prog_name="migrate-ddp")
