"""What every family uses: the library, operations, planning, and the glue to torch."""
