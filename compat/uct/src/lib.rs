//! `libuct.so.0`, for programs that were linked with `-luct` and call nothing in it.
