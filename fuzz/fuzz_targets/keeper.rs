#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tensorferry::testing::talk_to_keeper(bytes));
