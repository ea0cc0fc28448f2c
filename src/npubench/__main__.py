from npubench.bench.cli import main

main()
