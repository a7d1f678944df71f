from vlmfarm.main import main

main()
