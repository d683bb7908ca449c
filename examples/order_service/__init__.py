"""An order service: FastAPI with the engine in its lifespan. It keeps orders.db and shop.db in the current folder.

    pip install fastapi uvicorn
    uvicorn --app-dir examples --factory order_service.app:create_app --workers 2

    curl -X PUT localhost:8000/orders/A17 --json '{"customer": "c1", "item": "kettle", "country": "FR"}'
    curl -N localhost:8000/orders/A17/events &
    curl localhost:8000/webhooks/payment --json '{"event_id": "e1", "order_id": "A17", "paid": true}'
    curl localhost:8000/orders/A17

Kill a worker at any point, and the other takes over its orders.
"""
