//! Tests of what is particular to the shared-memory transport.

mod messages;
mod worker;
