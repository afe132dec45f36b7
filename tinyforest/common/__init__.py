"""What every package needs: errors, limits, atomic writes, number types and boards."""
