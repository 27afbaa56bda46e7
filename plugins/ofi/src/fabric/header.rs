//! Compares [`sys`](super::sys) with libfabric's headers.

use super::sys::{self, CONSTANTS, FIELDS};
use std::io::Write;
use std::process::{Command, Stdio};

/// `CPATH` chooses other headers than the system's.
#[test]
#[ignore = "needs libfabric's headers: cargo xtask test ofi"]
fn every_offset_size_and_constant_is_the_headers() {
    let headers = ["fabric", "fi_cm", "fi_domain", "fi_ext", "fi_rma"];
    let mut source = String::from_iter(headers.map(|name| format!("#include <rdma/{name}.h>\n")));
    let check = |fact: String| format!("_Static_assert({fact}, \"{fact}\");\n");
    for (name, value) in CONSTANTS {
        source += &check(format!("{name} == {value}ull"));
    }
    for (name, field, offset, size) in FIELDS {
        let field = field.trim_start_matches("r#");
        source += &check(format!("offsetof(struct {name}, {field}) == {offset}"));
        source += &check(format!("sizeof ((struct {name} *)0)->{field} == {size}"));
    }
    source += "#ifdef FI_MR_DMABUF\n";
    source += &check(format!("FI_MR_DMABUF == {}", sys::FI_MR_DMABUF));
    let (option, size) = (
        sys::FI_OPT_EFA_EMULATED_WRITE,
        size_of::<sys::fi_mr_dmabuf>(),
    );
    source += &check(format!("FI_OPT_EFA_EMULATED_WRITE == {option}"));
    source += &check(format!("sizeof(struct fi_mr_dmabuf) == {size}"));
    source += "#endif\n";

    let mut cc = Command::new("cc");
    cc.args(["-w", "-fsyntax-only", "-x", "c", "-"]);
    let mut cc = cc.stdin(Stdio::piped()).spawn().unwrap();
    let input = cc.stdin.take();
    input.unwrap().write_all(source.as_bytes()).unwrap();
    assert!(cc.wait().unwrap().success());
}
