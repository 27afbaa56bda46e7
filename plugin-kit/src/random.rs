//! Random numbers from the kernel.

use polyrail_plugin_api::{Context, Result};
use rustix::rand::{GetRandomFlags, getrandom};

/// A number that nobody can guess, and that no other process will have picked.
pub fn nonce() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .context("cannot get random bytes")?;
    Ok(u64::from_ne_bytes(bytes))
}
