from gangline.cli import main

main()
