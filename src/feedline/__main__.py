"""`python -m feedline`."""

if __name__ == "__main__":
    from feedline.cli import main

    main()
