from receipt_audit.cli.main import main

main()
