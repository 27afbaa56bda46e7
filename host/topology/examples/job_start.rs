//! Times what a job does at start: `job_start SYSFS_ROOT BUS_ID...`

use std::time::Instant;

use polyrail_topology::Topology;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (root, ids) = arguments
        .split_first()
        .ok_or("usage: job_start SYSFS_ROOT BUS_ID...")?;
    let ids: Vec<&str> = ids.iter().map(String::as_str).collect();
    let mut times = Vec::new();
    let mut found = 0;
    for _ in 0..201 {
        let start = Instant::now();
        found = Topology::for_devices(root, &ids, None)?.devices().count();
        times.push(start.elapsed());
    }
    let first = times[0];
    times.sort();
    println!("{found} devices: first {first:?}, median {:?}", times[100]);
    Ok(())
}
