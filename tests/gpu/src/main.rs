//! `polyrail-gpu-check MODULE [PREFIX]` runs the checks whose names start with `PREFIX`.
//!
//! Each runs in a process of its own, since drivers keep state for good. The same checks serve on
//! hardware and against the doubles; those that need a double's counters or faults say so.
//!
//! `polyrail-gpu-check --compare UCX_PERFTEST POLYRAIL` times CUDA memory on UCX and on Polyrail.

mod application;
mod batches;
mod compare;
mod contexts;
mod cuda;
mod double;
mod failures;
mod gpu;
mod group;
mod hip;
mod nics;
mod operations;
mod ordering;
mod partner;
mod plugin;
mod pools;
mod routes;
mod side;
mod speed;
mod warnings;

use std::process::{Command, ExitCode};
use std::time::Duration;

/// A check that takes longer has hung.
const PATIENCE: Duration = Duration::from_secs(240);

#[derive(Clone, Copy, PartialEq)]
enum Needs {
    Nothing,
    Cuda,
    /// It runs only when a prefix names it.
    CudaTiming,
    Double,
    CudaDouble,
    HipDouble,
}

/// A name, what it needs, and a function of the module's name that panics on failure.
type Check = (&'static str, Needs, fn(&str));

fn checks() -> impl Iterator<Item = &'static Check> {
    [
        plugin::CHECKS,
        contexts::CHECKS,
        operations::CHECKS,
        routes::CHECKS,
        ordering::CHECKS,
        pools::CHECKS,
        nics::CHECKS,
        batches::CHECKS,
        hip::CHECKS,
        warnings::CHECKS,
        failures::CHECKS,
        speed::CHECKS,
    ]
    .into_iter()
    .flatten()
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["--one", module, name] => run_here(module, name),
        ["--compare", perftest, polyrail] => compare::main(perftest.as_ref(), polyrail.as_ref()),
        [module] => run_all(module, ""),
        [module, prefix] => run_all(module, prefix),
        _ => {
            eprintln!("usage: polyrail-gpu-check cuda|rocm [PREFIX]");
            ExitCode::FAILURE
        }
    }
}

/// The command that runs one check in a new process.
fn child(module: &str, name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--one", module, name]);
    command
}

fn run_here(module: &str, name: &str) -> ExitCode {
    std::thread::spawn(|| {
        std::thread::sleep(PATIENCE);
        eprintln!("the check has hung");
        std::process::exit(1);
    });
    checks().find(|check| check.0 == name).unwrap().2(module);
    ExitCode::SUCCESS
}

fn run_all(module: &str, prefix: &str) -> ExitCode {
    let (mut passed, mut failed) = (0, 0);
    for &(name, needs, _) in checks().filter(|check| check.0.starts_with(prefix)) {
        if matches!(needs, Needs::Cuda | Needs::CudaTiming | Needs::CudaDouble) && module != "cuda"
        {
            println!("n/a   {name}: it is about CUDA");
        } else if needs == Needs::HipDouble && module != "rocm" {
            println!("n/a   {name}: it is about HIP");
        } else if needs == Needs::CudaTiming && prefix.is_empty() {
            println!("n/a   {name}: it is timed, and runs when it is named");
        } else if matches!(needs, Needs::Double | Needs::CudaDouble | Needs::HipDouble)
            && double::Double::of(module).is_none()
        {
            println!("n/a   {name}: it needs a double of the driver");
        } else {
            let status = child(module, name).status().unwrap();
            if status.success() {
                passed += 1;
                println!("ok    {name}");
            } else {
                failed += 1;
                println!("FAIL  {name}: {status}");
            }
        }
    }
    println!("{passed} passed, {failed} failed");
    ExitCode::from(u8::from(passed == 0 || failed > 0))
}
