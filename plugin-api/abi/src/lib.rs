//! The tables between the Polyrail host and its plugins.
