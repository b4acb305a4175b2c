"""The conventions of the Duke BCS-DBT collection: headers, laterality and tables."""
