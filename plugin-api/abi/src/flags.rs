//! Set operations for the types whose values are bits.

use crate::{
    Access, AtomicOps, Capabilities, DeviceFlags, OneSidedFlags, ProgressFlags, SendFlags,
};

macro_rules! bit_sets {
    ($($name:ident),*) => {$(
        impl $name {
            /// Whether every bit of `other` is set.
            #[inline]
            pub const fn contains(self, other: Self) -> bool {
                self.0 & other.0 == other.0
            }
        }

        impl std::ops::BitOr for $name {
            type Output = Self;

            #[inline]
            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }
    )*};
}

bit_sets!(
    Access,
    AtomicOps,
    Capabilities,
    DeviceFlags,
    OneSidedFlags,
    ProgressFlags,
    SendFlags
);
