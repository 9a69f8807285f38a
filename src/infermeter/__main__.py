from infermeter._cli.main import main

main()
