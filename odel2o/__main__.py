from odel2o.cli.main import main

main()
