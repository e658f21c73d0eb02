from tracegrade_collector.cli import main

main(prog_name="tracegrade")
