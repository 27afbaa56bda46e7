//! The ELF note that tells a plugin's transports without running it.
//!
//! Its owner is `Polyrail`, and its text is the module's name, a colon, and the names of its
//! transports with commas between them. A module with device memory lists its own name too.

/// The type of the note that lists a module's transports.
pub const NOTE_TRANSPORTS: u32 = 1;
