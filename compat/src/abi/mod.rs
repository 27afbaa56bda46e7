//! UCP's structures and constants, as of UCX 1.22. Earlier versions have a prefix of each structure.

/// Declares constants under their C names.
macro_rules! constants {
    ($($kind:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $kind = $value;)*)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}

/// Declares structures and their C types. A field that counts only when a bit of the mask is set
/// names that bit, and gets an accessor on [`Masked`](crate::pointer::Masked).
macro_rules! structures {
    ($($name:ident = $c_type:ident {
        $($field:ident: $kind:ty $(, if $bit_name:ident = $bit:literal)?;)*
    })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name {
                $(pub $field: $kind,)*
            }

            #[allow(dead_code, reason = "hints that Polyrail has no use for are declared too")]
            impl<'a> Masked<'a, $name> {
                $($(
                    #[inline(always)]
                    pub fn $field(self) -> Slot<'a, $kind> {
                        // SAFETY: this is the field's offset and type, and the bit that covers it.
                        unsafe { self.slot(1 << $bit, std::mem::offset_of!($name, $field)) }
                    }
                )?)*
            }
        )*

        #[cfg(test)]
        pub(super) const STRUCTURES: &[super::layout::Structure] = &[$(super::layout::Structure {
            c_type: stringify!($c_type),
            size: size_of::<$name>(),
            fields: &[$(super::layout::Field {
                name: stringify!($field),
                offset: std::mem::offset_of!($name, $field),
                size: size_of::<$kind>(),
                bit: &[$((stringify!($bit_name), $bit))?],
            },)*],
        },)*];
    };
}

mod constants;
#[cfg(test)]
mod layout;
mod structures;

pub use constants::*;
pub use structures::*;
