//! Safe traits for writing Polyrail plugins.
