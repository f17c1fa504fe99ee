def test_serve_binds_loopback_and_closes_handler(run_cli, tiny_checkpoint, monkeypatch):
    served_handlers = []

    def mock_serve(handler, host, port):  # tests/server covers the real function.
        served_handlers.append(handler)
        assert (host, port, handler.settings.max_beams) == ("127.0.0.1", 8123, 2)
        assert handler.engine.is_alive

    monkeypatch.setattr("handlers.server.serve", mock_serve)
    monkeypatch.setattr("handlers.server.configure_logging", lambda: None)
    result = run_cli("serve", tiny_checkpoint("text")[0], "--port", 8123, "--set", "max-beams=2")
    assert result.exit_code == 0 and not served_handlers[0].engine.is_alive
