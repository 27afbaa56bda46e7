//! The shared-memory transport as `libpolyrail_shm.so`.

polyrail_plugin_api::export_plugin!("shm", polyrail_shm_transport::module, transports = ["shm"]);
