"""What every package needs: errors, argument checks, units and files. It needs no torch."""
