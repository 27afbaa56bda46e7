//! Polyrail's settings: what can be set, where each value came from, and what a site forbids.
//!
//! ```
//! let mut config = polyrail_config::Config::defaults();
//! config.set("rendezvous.threshold", "64 KiB")?;
//! config.set("transports", "^tcp")?;
//! assert_eq!(config.size("rendezvous.threshold"), Some(65536));
//! assert!(config.list("transports").allows("shm"));
//! # Ok::<(), polyrail_config::ConfigError>(())
//! ```

#![forbid(unsafe_code)]

mod allow;
mod assignment;
mod config;
mod declared;
mod error;
mod file;
mod policy;
mod quantity;
mod setting;
mod sources;
mod suggest;
mod ucx;
mod undeclared;
mod value;

pub use allow::AllowList;
pub use assignment::Origin;
pub use config::{Config, Entry};
pub use error::ConfigError;
pub use setting::{Kind, Setting};
pub use sources::Sources;
pub use undeclared::Unused;
pub use value::Value;

// For Polyrail's own crates. These may change in any release.
#[doc(hidden)]
pub use {
    declared::{GPU_MODULES, KNOWN_MODULES, LOCAL_MODULE},
    policy::Policy,
    quantity::{parse_duration, parse_size},
    suggest::nearest,
    ucx::names::{UcxSetting, ucx_setting, ucx_settings},
    ucx::printed::UcxValue,
    ucx::{TELLTALE as UCX_TELLTALE, ucx_counterparts},
};
