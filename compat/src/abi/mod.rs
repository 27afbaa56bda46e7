//! UCP's structures and constants, as of UCX 1.22. Earlier versions have a prefix of each structure.

/// Declares constants under their C names, by their enum or as `define`.
macro_rules! constants {
    ($(#[doc = $about:literal] $c_type:ident: $kind:ty { $($name:ident = $value:expr,)* })*) => {
        $($(
            #[allow(dead_code, reason = "the header has them all")]
            pub const $name: $kind = $value;
        )*)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[super::layout::Constants] = &[$(super::layout::Constants {
            about: $about,
            c_type: stringify!($c_type),
            values: &[$((stringify!($name), $name as i64, stringify!($value)),)*],
        },)*];
    };
}

/// Declares structures and their C types. A field that counts only when a bit of the mask is set
/// names that bit, and gets an accessor on [`Masked`](crate::pointer::Masked). The bits are
/// of the enum after the C type. `as` gives a field's C type where its Rust type does not tell.
macro_rules! structures {
    ($(#[doc = $about:literal] $name:ident = $c_type:ident $(, $bits:ident)? {
        $($field:ident: $kind:ty $(as $c_kind:literal)? $(, if $bit_name:ident = $bit:literal)?;)*
    })*) => {
        $(
            #[doc = $about]
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name {
                $(pub $field: $kind,)*
            }

            impl Structure for $name {
                const MASK_SIZE: usize = [$(size_of::<$kind>()),*][0];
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
            about: $about,
            name: stringify!($name),
            c_type: stringify!($c_type),
            bits: &[$(stringify!($bits))?],
            size: size_of::<$name>(),
            fields: &[$(super::layout::Field {
                name: stringify!($field),
                kinds: &[$($c_kind,)? stringify!($kind)],
                offset: std::mem::offset_of!($name, $field),
                size: size_of::<$kind>(),
                bit: &[$((stringify!($bit_name), $bit))?],
            },)*],
        },)*];
    };
}

pub mod constants;
#[cfg(test)]
mod header;
#[cfg(test)]
mod layout;
mod structures;

pub use constants::*;
pub use structures::*;
