"""Spark forks its Python workers from this, so that each need not import XGBoost again."""

if __name__ == "__main__":
    from pyspark.daemon import manager

    import feedline.trees.cluster.spark  # noqa: F401

    manager()
