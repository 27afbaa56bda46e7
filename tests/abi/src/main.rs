//! What `cargo xtask abi` runs: writes `plugin.h` and, given `--freeze`, the frozen v1 copy.

use anyhow::Result;
use polyrail_abi_tests::{FROZEN_HEADER, FROZEN_TABLES, HEADER, TABLES, header, in_repository};
use std::fs;

fn main() -> Result<()> {
    fs::write(in_repository(HEADER), header(TABLES)?)?;
    println!("wrote {HEADER}");
    if std::env::args().any(|argument| argument == "--freeze") {
        fs::copy(in_repository(HEADER), in_repository(FROZEN_HEADER))?;
        let frozen = in_repository(FROZEN_TABLES);
        fs::remove_dir_all(&frozen)?;
        fs::create_dir(&frozen)?;
        for file in fs::read_dir(in_repository(TABLES))? {
            let file = file?;
            fs::copy(file.path(), frozen.join(file.file_name()))?;
        }
        println!("wrote {FROZEN_HEADER} and {FROZEN_TABLES}");
    }
    Ok(())
}
