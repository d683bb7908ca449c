from pathlib import Path

ROOT = Path(__file__).parents[2]
MINUTE, HOUR, DAY = 60, 3600, 86400
