//! Fetching a plugin's table and checking it before use.

use super::{Error, Result, TrustedEntry};
use crate::abi::{LayoutFormat, Table, TableId};
use abi_stable::abi_stability::abi_checking::check_layout_compatibility;
use abi_stable::type_layout::TypeLayout;

/// Asks for a table, which is `None` if the plugin lacks it.
pub(super) fn fetch<T: Table>(entry: TrustedEntry, transport: u32) -> Result<Option<&'static T>> {
    // SAFETY: the entry keeps the ABI's rules.
    let found = unsafe { entry.get()(T::ID, transport) };
    if found.table.is_null() {
        return Ok(None);
    }
    let name = T::LAYOUT.name();
    let mismatch = |detail: String| {
        Error::invalid(format!(
            "its {name} differs from this host's ({detail}); rebuild it against a released plugin API"
        ))
    };
    if found.size != size_of::<T>() {
        return Err(mismatch(format!(
            "{} bytes, not {}",
            found.size,
            size_of::<T>()
        )));
    }
    if !found.table.cast::<T>().is_aligned() {
        return Err(mismatch("it is misaligned".into()));
    }
    if found.layout_format == LayoutFormat::ABI_STABLE_0_11 && !found.layout.is_null() {
        // SAFETY: this format promises a `TypeLayout` that lives as long as the process.
        let layout = unsafe { &*found.layout.cast::<TypeLayout>() };
        // A built-in shares the host's own description, so there is nothing to compare.
        if !std::ptr::eq(layout, T::LAYOUT)
            && let Err(errors) = check_layout_compatibility(T::LAYOUT, layout)
        {
            polyrail_log::debug!("the layout of {name} differs: {errors}");
            return Err(mismatch(first_difference(&errors.to_string())));
        }
    }
    // Every table but this one holds only functions, and a C plugin can leave one out.
    if T::ID != TableId::MODULE {
        // SAFETY: the table is aligned and as large as `T`.
        let words = unsafe {
            crate::abi::array(found.table.cast::<usize>(), found.size / size_of::<usize>())
        };
        if let Some(index) = words.iter().position(|&word| word == 0) {
            return Err(Error::invalid(format!(
                "function {} of its {name} is null; every one is required",
                index + 1
            )));
        }
    }
    // SAFETY: checked above as far as it can be, and tables live as long as the process.
    Ok(Some(unsafe { &*found.table.cast::<T>() }))
}

/// The full report runs to hundreds of lines.
fn first_difference(report: &str) -> String {
    let first = report
        .lines()
        .find_map(|line| line.trim().strip_prefix("Error:"));
    first.unwrap_or("a changed layout").trim().to_owned()
}
