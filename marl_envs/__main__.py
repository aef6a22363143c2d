from marl_envs.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
