from oarlock.cli.main import main

raise SystemExit(main())
