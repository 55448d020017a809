from vllm_rocm.entrypoints.cli.main import main

raise SystemExit(main())
