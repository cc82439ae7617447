"""The Beam graph of an audit, and the runners that execute it. Importing this imports no Beam."""
