"""Cost tables and pricing."""

from snn_energy.table import DEFAULT_TABLE, Cost, CostTable, Sram, TableError, load_table, table_names

__all__ = ["DEFAULT_TABLE", "Cost", "CostTable", "Sram", "TableError", "load_table", "table_names"]
