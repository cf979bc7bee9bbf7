from moeserve.cli.main import main

main()
