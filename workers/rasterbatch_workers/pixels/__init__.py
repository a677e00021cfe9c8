"""From stored numbers to physical values: masks, scales, alignment and formulas."""
