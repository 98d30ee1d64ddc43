from liftline.cli import main

main()
