//! Failing with an error, and not by aborting, when memory runs out.

use crate::{Error, Result};

/// What the small allocations that cannot fail may need, those of an error's text among them.
const SLACK: usize = 1 << 20;

/// Fails unless `bytes` more could be allocated now, and leave some over.
///
/// `Box::new` and the standard collections abort the process when they cannot allocate. So ask this
/// before making one more of anything that a program or a peer can make many of, such as a connection.
pub fn ensure_room(bytes: usize) -> Result<()> {
    let mut trial = Vec::<u8>::new();
    trial.try_reserve_exact(bytes.saturating_add(SLACK))?;
    // Otherwise the compiler may leave the allocation out.
    std::hint::black_box(&mut trial);
    Ok(())
}

impl From<std::collections::TryReserveError> for Error {
    fn from(error: std::collections::TryReserveError) -> Self {
        std::io::Error::from(error).into()
    }
}
