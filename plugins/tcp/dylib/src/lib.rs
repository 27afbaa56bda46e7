//! The TCP transport as `libpolyrail_tcp.so`.

polyrail_plugin_api::export_plugin!("tcp", polyrail_tcp_transport::module, transports = ["tcp"]);
